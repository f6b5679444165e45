"""OpenAI's dialect: its bodies and errors, which the other text routes share, its models, and generating."""

from . import chat, completions, decisions, models, responses

routes = [*models.routes, *completions.routes, *chat.routes, *responses.routes, *decisions.routes]
