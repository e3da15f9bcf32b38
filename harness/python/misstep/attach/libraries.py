"""Where libraries other than the frameworks save weights, or score predictions."""

from misstep.attach.points import Point

SAFETENSORS_SAVE = Point("safetensors.torch", "save_file")
# Each of scikit-learn's metrics calls it on the targets and the predictions.
SCIKIT_LEARN_PAIRS = Point("sklearn.utils.validation", "check_consistent_length")
