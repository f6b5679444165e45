"""What a text model can be asked to do. It knows nothing of HTTP, or of any client's dialect."""

from .finding import TextModels
from .loading import Loader
from .model import TextModel
from .vocabulary import Vocabulary

__all__ = ["Loader", "TextModel", "TextModels", "Vocabulary"]
