"""Use an export that only nbtrain reads."""

import nbtrain

folder = ...

model = nbtrain.open_model(folder)


def predict(inputs, **settings):
    return model.predict(inputs, **settings)["prediction"].tolist()
