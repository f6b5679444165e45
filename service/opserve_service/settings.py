"""Every setting of the server. Each field is a flag of `opserve serve` and an `OPSERVE_*` variable."""

import ipaddress
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from opserve_engine import MAX_RANK, Limits, usable_cpus, usable_memory

GiB = 1 << 30
GRAPH_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


def _split(value: Any) -> Any:
    return [word for word in re.split(r"[,\s]+", value.lower()) if word] if isinstance(value, str) else value


def _split_sources(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _name_and_source(given: str) -> tuple[str, str]:
    """The name is empty where none is given, and a folder's path is made absolute."""
    name, is_named, source = given.partition("=")
    if not (is_named and GRAPH_NAME.fullmatch(name)):
        name, source = "", given
    if not source:
        raise ValueError(f"{given!r} names no folder and no hf://org/name")
    return name, source if source.startswith("hf://") else os.path.abspath(os.path.expanduser(source))


def _draft_source(given: str) -> str:
    return "=".join(filter(None, _name_and_source(given)))


def _named_source(given: str) -> str:
    """As name=source."""
    name, source = _name_and_source(given)
    is_on_hub = source.startswith("hf://")
    last = os.path.basename(source.partition("@")[0].rstrip("/") if is_on_hub else source)
    name = name or re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", last)
    if not GRAPH_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot be a graph's name; give one, as in embed={given}")
    return f"{name}={source}"


def _origin(given: str) -> str:
    """As a browser writes it: with no last slash, and no port that is its scheme's own."""
    parts = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?", given.lower())
    if not parts:
        if given == "*":
            return given
        raise ValueError(f"{given!r} is not an origin: a scheme, a host and no path, as in https://app.example")
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}"


Sources = Annotated[list[Annotated[str, AfterValidator(_named_source)]], NoDecode, BeforeValidator(_split_sources)]
Drafts = Annotated[list[Annotated[str, AfterValidator(_draft_source)]], NoDecode, BeforeValidator(_split_sources)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Origins = Annotated[list[Annotated[str, AfterValidator(_origin)]], NoDecode, BeforeValidator(_split)]
Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPSERVE_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # it may hold the API key
    )

    model: Sources = []
    """A model to serve: hf://org/name, a folder or a GGUF file, with name= before it to name it. It may be repeated."""
    draft: Drafts = []
    """A smaller model with the same tokenizer that speeds up a --model, as name=source; with one, just the source."""
    precision: Literal["float32", "bfloat16", "int16", "int8", "int4"] | None = None
    """What the matrix products of each --model may compute in: float32, bfloat16, int16, int8 or int4."""
    truncate: bool = False
    """Cut a text that is over its encoder's limit, unless the request says otherwise. By default it is read whole."""

    host: str = "127.0.0.1"
    """The address to listen on. Anything but loopback needs a key, or --no-auth."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""
    devices: Words = Field(default=["cpu"], min_length=1)
    """One worker for each, such as cpu,cuda:0. A call that names none goes to the kind listed first."""
    threads: Count | None = None
    """Compute threads of each process. By default the usable CPUs are shared out."""
    processes: Count = 1
    """Server processes, on one port and one store."""
    data_dir: Path = Field(default_factory=lambda: user_data_path("opserve"))
    """The store's folder. By default, in the user's data folder."""
    cache_dir: Path | None = None
    """Where packed weights are kept for all processes to share. By default, `cache` in the store's folder."""
    store_quota: Size = ByteSize(64 * GiB)
    """The most that the store may hold."""

    api_key: SecretStr | None = None
    """An admin key."""
    key_file: FilePath | None = None
    """A file of `name role key` lines, read again when it changes."""
    no_auth: bool = False
    """Serve beyond loopback with no key."""
    allowed_hosts: Words = []
    """Further host names to accept in Host and Origin, such as a proxy's."""
    allowed_origins: Origins = []
    """Web pages that may call the server, such as https://app.example; or * for any, on a server with keys."""
    tls_cert: FilePath | None = None
    """A PEM certificate chain: serve HTTPS."""
    tls_key: FilePath | None = None
    """Its private key, if that is a separate file."""

    max_body_bytes: Size = ByteSize(2 * GiB)
    """The largest request body, before and after inflating."""
    max_nesting: int = Field(default=64, ge=8, le=200)
    """How deep a body's lists and objects may nest."""
    max_rank: int = Field(default=MAX_RANK, ge=1, le=MAX_RANK)
    """The most axes of a tensor in a request."""
    max_nodes: Count = Limits().nodes
    """The most nodes of a graph."""
    max_outputs: Count = Limits().outputs
    """The most outputs of a call."""
    max_memory_bytes: Size = ByteSize(Limits().memory_bytes)
    """The most scratch and output memory of one call."""
    max_flops: Amount = Limits().flops
    """The most arithmetic of one call."""
    max_seconds: Amount = 600
    """The longest a call may take, queueing and planning included. A recording has this for each of its minutes."""
    max_requests: Count = 512
    """Requests in flight in each process, past which the next gets 429."""
    memory_budget_bytes: Size = Field(default_factory=lambda: ByteSize(usable_memory() // 2))
    """Memory for all requests in flight, shared out among the processes. By default, half of the usable memory."""
    weight_budget_bytes: Size | None = None
    """Memory for the weights of registered graphs. By default, three quarters of the usable memory."""
    flops_budget: Amount = 2 * Limits().flops
    """Arithmetic of all calls in flight in each process."""
    max_batch_rows: Count = 32
    """The most rows that dynamic batching puts into one run."""
    max_batch_flops: Amount | None = None
    """The most arithmetic in one batch; a larger call runs in slices. The default suits the device."""
    max_batch_tokens: Count | None = None
    """The most tokens in one batch of a text route. By default 256 for each CPU thread, or 16,384 on a GPU."""
    max_texts: Count = 16_384
    """The most texts in a request to a text route."""
    max_text_chars: Count = 1 << 26
    """The most characters in all the texts of a request."""
    max_request_tokens: Count = 1 << 22
    """The most tokens that a request's texts may have the model read, in all their windows."""
    max_images: Count = 256
    """The most images in a request."""
    max_image_pixels: Count = 1 << 27
    """The most pixels of an image, as it comes and once it is resized."""
    max_audio_hours: Amount = 12
    """The longest recording to transcribe."""
    max_audio_bytes: Size = ByteSize(8 * GiB)
    """The largest upload of a recording, which goes to a temporary file."""
    kv_cache_bytes: Size | None = None
    """Memory for the KV caches of all models and processes. By default, a quarter of --memory-budget-bytes."""
    max_sequences: Count = 256
    """The most texts that each process generates at once. Further ones wait."""
    max_draft_tokens: int = Field(default=16, ge=0, le=64)
    """The most tokens that one step guesses for a text. 0 turns speculation off."""

    stall_seconds: Amount = 30
    """How long an upload or a download may make no progress."""
    stuck_seconds: Amount = 60
    """How long cancelled work may go on, or a process not respond, before that process is replaced."""
    keep_alive_seconds: Amount = 620
    """How long an idle connection stays open. Keep it above your proxy's."""
    drain_delay_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """How long to keep accepting calls after SIGTERM, while readiness fails."""
    drain_seconds: Amount = 30
    """How long accepted calls then have to finish."""
    log_level: Literal["info", "warning", "error"] = "info"
    """At info, every request is logged; at warning, only those that fail."""

    @field_validator("devices")
    @classmethod
    def _distinct_devices(cls, devices: list[str]) -> list[str]:
        devices = ["cuda:0" if device == "cuda" else device for device in devices]
        if len(set(devices)) < len(devices):
            raise ValueError("a device is listed twice; for several CPU workers, use --processes")
        return devices

    @field_validator("api_key")
    @classmethod
    def _one_word(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        words = key.get_secret_value().split()  # a secret mounted from a file often ends in a newline
        if len(words) != 1:
            raise ValueError("a key must be one word")
        return SecretStr(words[0])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.precision and not self.model:
            raise ValueError("--precision goes with --model; a pushed graph is given its own")
        if len(self.models) < len(self.model):
            raise ValueError("two models have the same name; give each its own, as in --model name=source")
        self._check_drafts()
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.no_auth and self.has_keys:
            raise ValueError("--no-auth cannot be given with --api-key or --key-file")
        if "*" in self.allowed_origins and not self.has_keys:
            raise ValueError("--allowed-origins '*' needs --api-key or --key-file, or any web page could use the store")
        if not (is_loopback(self.host) or self.has_keys or self.no_auth):
            raise ValueError(f"listening on {self.host!r} needs --api-key or --key-file, or an explicit --no-auth")
        return self

    def _check_drafts(self) -> None:
        if self.draft and not self.model:
            raise ValueError("--draft goes with --model; a pushed model is given its own, with `opserve push --draft`")
        for name, source in map(_name_and_source, self.draft):
            if name not in self.models and (name or len(self.models) > 1):
                fault = (
                    f"names {name!r}, which is no --model" if name else f"{source} must name its model, as name=source"
                )
                raise ValueError(f"--draft {fault}; the models are {', '.join(self.models)}")
        if len(self.drafts) < len(self.draft):
            raise ValueError("--draft is given twice for one model")

    @property
    def drafts(self) -> dict[str, str]:
        """The source of each, by its model's name."""
        return {name or next(iter(self.models)): source for name, source in map(_name_and_source, self.draft)}

    @property
    def models(self) -> dict[str, str]:
        """The source of each, by name."""
        return dict(given.split("=", 1) for given in self.model)

    @property
    def has_keys(self) -> bool:
        return self.api_key is not None or self.key_file is not None

    @property
    def process_memory(self) -> int:
        return self.memory_budget_bytes // self.processes

    @property
    def process_kv_cache(self) -> int:
        return (self.kv_cache_bytes or self.memory_budget_bytes // 4) // self.processes

    def threads_of(self, process: int) -> int:
        share, spare = divmod(usable_cpus(), self.processes)
        return self.threads or max(1, share + (process < spare))

    def engine_limits(self) -> Limits:
        return Limits(
            memory_bytes=min(self.max_memory_bytes, self.process_memory),
            flops=int(min(self.max_flops, self.flops_budget)),
            nodes=self.max_nodes,
            outputs=self.max_outputs,
            weight_bytes=self.weight_budget_bytes or max(usable_memory() * 3 // 4, self.memory_budget_bytes),
        )
