"""What the replies to one prompt may say, and how each is kept to that and read."""

from copy import copy

from opserve.errors import Invalid

from ...scheduler import Steps
from ...scheduler.generation.sequences import Constraint
from ..chats import Chats, Guide, Phase, Plan, Rules
from ..chats.chat import Call, Chat
from ..grammars import Grammar, schema_text
from ..model import TextModel
from .choices import Choice
from .detokenizer import Alphabet, Detokenizer
from .request import GenerationRequest
from .stops import StopStrings


class Replies:
    def __init__(self, model: TextModel, request: GenerationRequest, chats: Chats | None, logits: int) -> None:
        """`chats` are the model's, if it has a template and the request needs them."""
        assert model.decoding
        self._decoding, self._chats, self._logits = model.decoding, chats, logits
        self._schema: Grammar | None = None
        if request.schema is not None:
            self._schema = model.decoding.grammars(logits, chats).compile(schema_text(request.schema))
        vocabulary = model.tokenizer.vocabulary
        self._stops = StopStrings(request.stop, () if self._schema else model.text.stop, vocabulary.special)
        self._alphabet = Alphabet(vocabulary, self._stops.symbols, {})
        self._plan, self._starts_text = Plan(), False
        self._rules: Rules | None = None

    def to_chat(self, chat: Chat, start: Phase) -> Steps["Replies"]:
        """The replies to a chat, in place of these, which go on from a text."""
        chats, replies = self._chats, copy(self)
        assert chats
        if chat.continues and self._schema:
            raise Invalid("a message that is continued cannot have a schema", "response_format")
        replies._alphabet = Alphabet(self._alphabet.vocabulary, self._stops.symbols, chats.symbols)
        replies._starts_text = not chat.continues
        if self._schema or (plan := chats.free_plan(chat, start)) is None:
            rules = yield from chats.rules(chat, start, self._schema, self._decoding.grammars(self._logits, chats))
            plan, replies._rules, replies._schema = rules.plan, rules, rules.schema
        replies._plan = plan
        return replies

    def constraint(self) -> Constraint | None:
        if self._rules:
            return Guide(self._rules, Detokenizer(self._alphabet, self._starts_text).add)
        return self._schema.start() if self._schema else None

    def choice(self, index: int) -> Choice:
        detokenizer = Detokenizer(self._alphabet, self._starts_text)
        return Choice(index, detokenizer, self._plan, self._stops, keeps_text=self._schema is not None)

    def check_call(self, call: Call) -> None:
        assert self._rules
        self._rules.tools[call.name].check(call.arguments, f'the model\'s call of "{call.name}"', "tools")

    def check_content(self, content: list[str]) -> None:
        assert self._schema
        self._schema.check("".join(content))
