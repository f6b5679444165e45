"""OpenAI's dialect: its bodies and errors, which the other text routes share, its models, and generating."""

from . import chat, completions, models

routes = [*models.routes, *completions.routes, *chat.routes]
