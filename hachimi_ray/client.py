"""The HTTP client of `hachimi serve`. It needs neither Ray nor the encoders."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, TypedDict

import httpx2
import tenacity

from hachimi_ray.conditioning import Conditioning, Origin, as_conditioning, as_conditionings
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import POOLED, length_flag
from hachimi_ray.location import redact
from hachimi_ray.safetensors_header import decode_header

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Self, Unpack  # noqa: UP035 - Python 3.10 has neither

logger = logging.getLogger(__name__)

API_KEY_VARIABLE = "HACHIMIMT_API_KEY"

_BACKOFF = tenacity.wait_random_exponential(multiplier=0.25, min=0.1, max=10)
_CONNECT_SECONDS = 10.0
_LONGEST_RETRY_AFTER = 60


def check_api_key(key: str, origin: str = API_KEY_VARIABLE) -> str:
    """An empty key is most often an unset variable, and must not silently turn the check off."""
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"An API key is one or more ASCII characters, without spaces. Correct or unset {origin}.")
    return key


Loras = Mapping[str, float] | Iterable[str | tuple[str, float] | Mapping[str, Any]] | str


class Choices(TypedDict, total=False):
    """What a call may choose in place of the server's own settings."""

    model: str | None
    dialect: str | None
    layer: int | None
    loras: Loras | None


class _Transient(Exception):
    """A failure that is worth retrying."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(int(retry_after), _LONGEST_RETRY_AFTER) if retry_after.isdecimal() else 0


class Client:
    """Gets a model's text conditioning from a server. Threads may share one, and processes may inherit or unpickle it.

    `api_key` defaults to HACHIMIMT_API_KEY. `timeout` is how many seconds an attempt waits for the
    server's next byte. A lost connection, a time-out, a full queue or a replica's death is
    retried up to `retries` times, with growing pauses: by default, for about a minute in all.
    A request that the server refuses raises a `HachimiError` immediately.

    The methods that take prompts also take the keywords `model`, `dialect`, `layer` and `loras`:
    `client.encode("a (red:1.2) fox", model="anime", dialect="comfyui", loras={"ink": 0.8})`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float = 300.0,
        retries: int = 16,
    ) -> None:
        if not timeout > 0 or retries < 0:
            raise InputError(f"timeout must be above 0 and retries at least 0, not {timeout} and {retries}.")
        key, origin = (os.environ.get(API_KEY_VARIABLE), API_KEY_VARIABLE) if api_key is None else (api_key, "api_key")
        self._headers = {} if key is None else {"Authorization": f"Bearer {check_api_key(key, origin)}"}
        self._url, self._timeout, self._retries = _checked_url(url), timeout, retries
        self._shown = redact(self._url)
        self._said: set[str] = set()
        self._identities: dict[str | None, str] = {}  # by model
        self._connections: dict[int, httpx2.Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connections": {}}

    @property
    def _http(self) -> httpx2.Client:
        """One per process: child processes that shared a connection would read each other's replies."""
        return self._connections.get(os.getpid()) or self._connections.setdefault(
            os.getpid(),
            httpx2.Client(
                base_url=self._url,
                headers=self._headers,
                timeout=httpx2.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            ),
        )

    def encode(
        self,
        prompts: str | Iterable[str],
        prompts_2: str | Iterable[str | None] | None = None,
        negative_prompts: str | Iterable[str | None] | None = None,
        **choices: Unpack[Choices],
    ) -> Conditioning:
        """Like `Encoder.encode`, in fp16: `pipe(**client.encode("a red fox").pipeline_kwargs())`."""
        texts = _fields(prompts=prompts, prompts_2=prompts_2, negative_prompts=negative_prompts)
        return as_conditioning(*self._encode(texts | _chosen(**choices)))

    def encode_each(
        self,
        prompts: str | Iterable[str],
        prompts_2: str | Iterable[str | None] | None = None,
        negative_prompts: str | Iterable[str | None] | None = None,
        **choices: Unpack[Choices],
    ) -> list[Conditioning]:
        """Like `Encoder.encode_each`: one request, in which no prompt is padded to the length of another."""
        texts = _fields(prompts=prompts, prompts_2=prompts_2, negative_prompts=negative_prompts)
        return as_conditionings(*self._encode(texts | _chosen(**choices) | {"padding": "own"}))

    def encode_ids(
        self,
        input_ids: Any,
        negative_prompts: str | Iterable[str | None] | None = None,
        **choices: Unpack[Choices],
    ) -> Conditioning:
        """Like `encode`, from token ids: lists, arrays or tensors that are nested by prompt, encoder and window."""
        body = {"input_ids": input_ids, **_fields(negative_prompts=negative_prompts)}
        return as_conditioning(*self._encode(body | _chosen(**choices)))

    def pooled(self, prompts: str | Iterable[str], **choices: Unpack[Choices]) -> Tensor:
        """Only the pooled vectors. For SDXL they are [B, 1280], a hundredth of the bytes of a full reply."""
        return self._encode(_fields(prompts=prompts) | _chosen(**choices) | {"outputs": "pooled"})[0][POOLED]

    def tokenize(
        self,
        prompts: str | Iterable[str],
        prompts_2: str | Iterable[str | None] | None = None,
        **choices: Unpack[Choices],
    ) -> list[dict[str, Any]]:
        """For each prompt: `tokens`, `windows`, `truncated`, `lost_text`, each encoder's `ids` and any `weights`."""
        body = _fields(prompts=prompts, prompts_2=prompts_2) | _chosen(**choices)
        return self._json("/v1/tokenize", body)["prompts"]

    def info(self, model: str | None = None) -> dict[str, Any]:
        """A model's identity and encoder, and the server's hardware and limits."""
        return self._json("/info" if model is None else f"/info?{httpx2.QueryParams(model=model)}")

    def models(self) -> dict[str, Any]:
        """The server's models (`data`) and LoRAs (`loras`), each with its `name`."""
        return self._json("/v1/models")

    def close(self) -> None:
        if http := self._connections.pop(os.getpid(), None):
            http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, body: dict[str, Any]) -> tuple[dict[str, Tensor], Tensor, Origin]:
        """The reply's tensors, which prompts were truncated, and what encoded them."""
        import torch
        from safetensors import SafetensorError
        from safetensors.torch import load

        reply = self._request("/v1/encode", body)
        try:
            tensors, facts = load(reply.content), decode_header(reply.content).metadata
        except (SafetensorError, ValueError):
            raise self._wrong_server() from None
        if "identity" not in facts:
            raise self._wrong_server()
        identity = reply.headers.get("X-Model-Identity", facts["identity"])  # without this request's layer and LoRAs
        if self._identities.get(body.get("model"), identity) != identity:
            logger.warning("%s now holds another encoder: its embeddings differ from the earlier ones.", self._shown)
        self._identities[body.get("model")] = identity
        for notice in set(json.loads(facts["notices"])) - self._said:
            self._said.add(notice)
            logger.warning(notice)
        origin = Origin(facts["identity"], facts.get("family"), int(facts.get("max_length", 0)))
        if cut := json.loads(facts["truncated"]):
            fix = f"Start the server with a higher {length_flag(origin.max_length)} to keep more."
            if origin.max_length and any(name.startswith(POOLED) for name in tensors):
                fix += " This model's CLIP always stops at 75 tokens."
            logger.warning("%d prompt(s) were cut. %s", len(cut), fix)
        truncated = torch.zeros(len(tensors["windows"]), dtype=torch.bool)
        truncated[cut] = True
        return tensors, truncated, origin

    def _json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        reply = self._request(path, body)
        try:
            return reply.json()
        except ValueError:
            raise self._wrong_server() from None

    def _wrong_server(self) -> HachimiError:
        return HachimiError(f"{self._shown} answered, but not as a hachimi server does. Check the address.")

    def _request(self, path: str, body: dict[str, Any] | None) -> httpx2.Response:
        try:
            content = None if body is None else json.dumps(body, ensure_ascii=False, default=_as_lists).encode()
        except TypeError as error:
            raise InputError(f"Prompts and names must be strings, and ids and scales numbers: {error}.") from None
        except UnicodeEncodeError:
            raise InputError("A prompt holds half of a surrogate pair: remove it.") from None
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=_pause,
            reraise=True,
        )
        try:
            return retrying(self._attempt, path, content)
        except _Transient as error:
            raise HachimiError(f"{self._shown} gave no answer in {self._retries + 1} attempt(s). {error}") from None

    def _attempt(self, path: str, content: bytes | None) -> httpx2.Response:
        method, headers = ("GET", {}) if content is None else ("POST", {"Content-Type": "application/json"})
        try:
            reply = self._http.request(method, path, content=content, headers=headers)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise _Transient(f"Can't connect ({error}). Is `hachimi serve` running there?") from None
        except httpx2.TimeoutException:
            raise _Transient("The request timed out. Raise `timeout`, or send fewer prompts at once.") from None
        except httpx2.TransportError as error:
            raise _Transient(f"The connection was lost ({error}).") from None
        if reply.is_success:
            return reply
        try:
            error_body = reply.json()["error"]
            message, param, ours = error_body["message"], error_body.get("param"), True
        except (ValueError, KeyError, TypeError):
            message, param, ours = f"HTTP {reply.status_code} {reply.reason_phrase} for {path}.", None, False
        status = reply.status_code
        # Serve's proxy answers 500 for a replica that died, and this 404 while the application starts or stops.
        from_proxy = not ours and (status == 500 or (status == 404 and "/-/routes" in reply.text))
        if status in (408, 429, 502, 503, 504) or from_proxy:
            raise _Transient(message, reply.headers.get("Retry-After", ""))
        if status == 401:
            message = f"{self._shown} got no API key or a wrong one. Pass api_key, or set {API_KEY_VARIABLE}."
        is_invalid = status in (400, 413, 422) or (status == 404 and param in ("model", "loras"))
        raise (InputError if is_invalid else HachimiError)(message)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    # The random part keeps clients that were refused together from returning together.
    return _BACKOFF(state) + (error.wait if isinstance(error, _Transient) else 0)


def _checked_url(url: str) -> str:
    try:
        parsed = httpx2.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return url.rstrip("/").removesuffix("/v1")
    except httpx2.InvalidURL:
        pass
    shown = redact(url).rpartition("@")[2]  # without a scheme, it is no URI to `redact`
    raise InputError(f"The server's address must look like http://127.0.0.1:8000, not {shown!r}.")


def _fields(**given: object) -> dict[str, Any]:
    body = {}
    for name, texts in given.items():
        if isinstance(texts, Iterable) and not isinstance(texts, bytes | Mapping | Set):
            body[name] = [texts] if isinstance(texts, str) else list(texts)
        elif texts is not None:
            raise InputError(f"{name} must be a string or a list of strings, not {type(texts).__name__}.")
    return body


def _chosen(**choices: Any) -> dict[str, Any]:
    if unknown := choices.keys() - Choices.__annotations__:
        raise TypeError(
            f"There is no argument {min(unknown)!r}. The keywords are {', '.join(Choices.__annotations__)}."
        )
    body = {name: value for name, value in choices.items() if value is not None}
    if loras := body.pop("loras", None):
        each = loras.items() if isinstance(loras, Mapping) else loras if isinstance(loras, Iterable) else [loras]
        body["loras"] = [_lora(loras)] if isinstance(loras, str) else [*map(_lora, each)]
    return body


def _lora(given: object) -> dict[str, Any]:
    match given:
        case str():
            return {"name": given}
        case (str(name), scale):
            return {"name": name, "scale": scale}
        case Mapping():
            return dict(given)
    raise InputError(f'loras takes names and scales, such as {{"ink": 0.8}} or ["ink"], not {given!r}.')


def _as_lists(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as numpy's and torch's arrays and numbers have
        raise TypeError(f"got {type(value).__name__}")
    return value.tolist()
