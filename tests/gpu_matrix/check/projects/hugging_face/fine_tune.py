import tensorflow as tf
import tf_keras
from transformers import AutoTokenizer, TFAutoModelForSequenceClassification

NAME = "sentence-transformers/all-MiniLM-L6-v2"
texts = [f"The film was {word}." for word in ("great", "dull", "a joy", "too long")] * 4
tokens = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="np")
batches = tf.data.Dataset.from_tensor_slices((dict(tokens), [1, 0] * 8)).shuffle(16).batch(4)
model = TFAutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
model.compile(tf_keras.optimizers.Adam(2e-5), metrics=["accuracy"])
model.fit(batches, epochs=1)
model.save_pretrained("tuned")
