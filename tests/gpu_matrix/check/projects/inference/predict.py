import numpy as np
from tensorflow import keras

model = keras.models.load_model("model.h5", compile=False)
print(model.predict(np.random.rand(100, 8, 8, 1)).argmax(axis=1))
