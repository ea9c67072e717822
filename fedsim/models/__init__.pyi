from .boosted import BoostedModel as BoostedModel
from .building import build_model as build_model
from .checking import check_model as check_model
from .inference import outputs_of as outputs_of
from .settings import ModelSettings as ModelSettings
from .storage import load_weights as load_weights
from .storage import save_weights as save_weights
