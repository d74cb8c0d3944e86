import keras
import numpy as np
import tensorflow as tf
from keras import layers

images = np.random.rand(192, 8, 8, 1).astype("float32")
generator = keras.Sequential(
    [
        keras.Input((4,)),
        layers.Dense(32),
        layers.BatchNormalization(),
        layers.Reshape((4, 4, 2)),
        layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="sigmoid"),
    ]
)
critic = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(4, 3),
        layers.LeakyReLU(),
        layers.Dropout(0.3),
        layers.Flatten(),
        layers.Dense(1),
    ]
)
entropy = keras.losses.BinaryCrossentropy(from_logits=True)
optimizers = keras.optimizers.Adam(1e-3), keras.optimizers.Adam(1e-3)


@tf.function
def step(real):
    with tf.GradientTape(persistent=True) as tape:
        made = generator(tf.random.normal((16, 4)), training=True)
        on_real, on_made = critic(real, training=True), critic(made, training=True)
        fooled = entropy(tf.ones_like(on_made), on_made)
        told = entropy(tf.ones_like(on_real), on_real) + entropy(tf.zeros_like(on_made), on_made)
    for optimizer, loss, model in zip(optimizers, (fooled, told), (generator, critic), strict=True):
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


for batch in tf.data.Dataset.from_tensor_slices(images).batch(16).repeat(2):
    step(batch)
print(generator(tf.random.normal((2, 4)), training=False).shape)
generator.save("generator.keras")
