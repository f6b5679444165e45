"""OpenAI's dialect: its bodies and errors, which the other text routes share, its models, generating and speech."""

from . import audio, chat, completions, decisions, models, responses

routes = [*models.routes, *completions.routes, *chat.routes, *responses.routes, *decisions.routes, *audio.routes]
