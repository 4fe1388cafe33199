from .loggers import ResumableCSVLogger as ResumableCSVLogger
from .loggers import ResumableWandbLogger as ResumableWandbLogger
