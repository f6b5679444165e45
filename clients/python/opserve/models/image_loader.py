"""From the folder of a model that takes images to a graph. One that also takes text has both towers in it."""

from dataclasses import replace

from .._graph import Graph
from ..errors import Invalid
from ..text import ImageConfig, Task, TextConfig
from .checkpoint import Checkpoint
from .folder import Folder
from .heads.classifier import scores_of
from .heads.head import architecture
from .modules import Modules
from .preprocessor import Preprocessor
from .settings import Settings, unsupported
from .tokenizer import TokenizerFiles
from .towers import ImageTower

_CLASSIFIER = "ForImageClassification"


class ImageLoader:
    def __init__(
        self, folder: Folder, modules: Modules, family: type[ImageTower], config: Settings, task: Task | None
    ) -> None:
        self._folder, self._family, self._whole = folder, family, config
        self._config = family.read_config(config)
        family.check_config(config | self._config)
        if modules.after:
            raise unsupported(f"A {modules.after[0].kind} module after a model of images")
        is_classifier = architecture(config).endswith(_CLASSIFIER)
        self._task: Task = task or ("classify" if is_classifier else "embed")
        self._text_tower = None if is_classifier else family.text_tower
        if self._task not in ("embed", "classify"):
            raise Invalid(f"a model of images has the task embed or classify, but not {task}")
        if self._text_tower and self._task == "classify":
            raise Invalid("it has no labels of its own. With the task embed, it scores a request's candidate_labels")
        self._processor = Preprocessor(folder, modules.directory, family.processor_class)
        if self._text_tower:
            self._files = TokenizerFiles(folder, modules.directory, config)
            self._tokenizer, self._side = self._files.read(lower_case=False)

    def graph(self, checkpoint: Checkpoint) -> Graph:
        graph, folder, processor = Graph(), self._folder, self._processor
        model = self._family(graph, self._config, checkpoint, processor)
        image = ImageConfig([processor.height, processor.width], model.patch_count, processor.size, processor.filter)
        text = TextConfig(self._task, "", image.patches, hub_id=folder.hub_id, revision=folder.revision, image=image)
        if self._task == "classify":
            graph.output("logits", model.classifier(model.features(), "classifier"))
            graph.text = replace(text, labels=model.labels, scores=scores_of(self._config, len(model.labels)))
        elif self._text_tower:
            text = replace(text, tokenizer=self._tokenizer.to_str(), truncation_side=self._side)
            graph.output(text.image_output, model.embedding_output())  # first, as the output that int4 measures
            named = {name: self._tokenizer.token_to_id(token) for name, token in self._files.special_tokens.items()}
            ids = {name: index for name, index in named.items() if index is not None}
            tower = self._text_tower(graph, self._text_tower.read_config(self._whole), checkpoint, self._files, ids)
            graph.output("embedding", tower.embedding_output())
            graph.text = tower.described(replace(text, max_tokens=tower.max_tokens))
        else:
            graph.output("embedding", model.embedding_output())
            graph.text = text
        return graph
