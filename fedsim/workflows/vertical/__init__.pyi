from .deployment import deploy_vertical as deploy_vertical
from .deployment import predict_deployed as predict_deployed
from .prediction import predict_vertical as predict_vertical
from .training import train_vertical as train_vertical
