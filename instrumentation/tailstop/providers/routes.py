"""Which wire format a request speaks, whose it is, and whether it costs anything."""

import posixpath
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct, structs

from tailstop.core.price_list import billing_provider
from tailstop.core.upstreams import API_VERSIONS
from tailstop.providers.anthropic import AnthropicMessages
from tailstop.providers.bedrock import Converse
from tailstop.providers.cohere import CohereChat, CohereOldChat
from tailstop.providers.gemini import Gemini
from tailstop.providers.gemini_interactions import GeminiAgents, GeminiInteractions, names_agent
from tailstop.providers.ollama import OllamaChat, OllamaGenerate
from tailstop.providers.openai_chat import OpenAIChat
from tailstop.providers.openai_responses import OpenAICompaction, OpenAIResponses
from tailstop.providers.openai_sockets import OpenAIRealtime, SocketResponses
from tailstop.providers.other import Embeddings, Opaque, TextCompletion
from tailstop.providers.types import Format

OPENAI, AZURE, ANTHROPIC = "openai", "azure.ai.openai", "anthropic"
GEMINI, VERTEX, BEDROCK = "gcp.gemini", "gcp.vertex_ai", "aws.bedrock"
COHERE, OLLAMA = "cohere", "ollama"
RESPONSES, INTERACTIONS, OPAQUE = OpenAIResponses(), GeminiInteractions(), Opaque()
DECISIONS = "openai-decisions"  # the price list has this API as a provider, with rates of its own
OTHER_ROUTE_USD = 0.10
UNKNOWN = "other"  # the operation of a route that is charged only if it names a model or reports usage

_APIS = {"openai": OPENAI, "azure": AZURE, "anthropic": ANTHROPIC, "gemini": GEMINI, "bedrock": BEDROCK}
_HOSTS = {
    r"(.+\.)?api\.openai\.com": OPENAI,
    r".+\.(openai|services\.ai|cognitiveservices)\.azure\.com": AZURE,
    r"api\.anthropic\.com": ANTHROPIC,
    r"generativelanguage\.googleapis\.com": GEMINI,
    r"(.+-)?aiplatform\.googleapis\.com": VERTEX,
    r"bedrock-runtime(-fips)?\..+\.amazonaws\.com": BEDROCK,
}
# The end of a path, its format, and the provider whose route it is. The first that matches wins.
_METERED: list[tuple[str, Format, str]] = [
    (r"/chat/completions", OpenAIChat(), OPENAI),
    (r"/responses", RESPONSES, OPENAI),
    (r"/responses/compact", OpenAICompaction(), OPENAI),
    (r"/embeddings", Embeddings(), OPENAI),
    (r"/completions", TextCompletion(), OPENAI),
    (r"/v1/messages", AnthropicMessages(), ANTHROPIC),
    (r"/anthropic/models/(?!count-tokens)[^/]+:(stream)?rawPredict", AnthropicMessages(), ANTHROPIC),
    (r":(stream)?generateContent", Gemini(), GEMINI),
    (r":(embedContent|batchEmbedContents)|/models/[^/]*embedding[^/]*:predict", Embeddings(), GEMINI),
    (r"/v1(alpha|beta1?)?/(.+/)?interactions", INTERACTIONS, GEMINI),
    (r"/v2/chat", CohereChat(), COHERE),
    (r"/v1/chat", CohereOldChat(), COHERE),
    (r"/api/chat", OllamaChat(), OLLAMA),
    (r"/api/generate", OllamaGenerate(), OLLAMA),
    (r"/model/.+/converse(-stream)?", Converse(), BEDROCK),
    (r"/model/.*anthropic\..+/invoke(-with-response-stream)?", AnthropicMessages(), BEDROCK),
    (r"/model/.*embed.+/invoke", Embeddings(), BEDROCK),
]
# Routes that a request cannot price: the operation, and the dollars held and charged for one.
_FLAT = [
    (r"/(v1|deployments/[^/]+)/images/(generations|edits|variations)|/models/imagen[^/]*:predict", "image", 0.25),
    (r"/(v1|deployments/[^/]+)/audio/(speech|transcriptions|translations)", "audio", 0.10),
    (r"/model/.+/invoke(-with-response-stream)?", "invoke", OTHER_ROUTE_USD),
]
# These paths are too common to mean a model anywhere but at a provider.
_FLAT_AT_PROVIDERS = [
    (r"/videos(/edits|/extensions|/[^/]+/remix)?|:predictLongRunning", "video", 5.0),
    (r"/batches|:batchGenerateContent|:asyncBatchEmbedContent|/batchPredictionJobs|/async-invoke", "batch", 5.0),
    (r"/cachedContents", "cache", OTHER_ROUTE_USD),
    (r"/fine_tuning/jobs|/tuningJobs|/tunedModels", "tuning", 5.0),
    (r"/runs|/submit_tool_outputs|/sessions|/sessions/[^/]+/events", "hosted_agent", 1.0),
]
_FREE = (
    r"/count[-_]tokens(:rawPredict)?|/input_tokens|:(count|compute)Tokens|/(de)?tokenize|/moderations|[/:]cancel"
    r"|/(files|uploads|conversations|assistants|threads|skills)(/(?!runs$)[^/]+(/(items|messages|parts|complete))?)?"
    r"|/chat/completions/[^/]+|/api/event_logging/batch|/oauth/token|/traces/ingest"
    r"|/(vector_stores|chatkit)(/[^/]+){0,3}|/agents(/[^/]+)?"
    r"|/realtime/(sessions|transcription_sessions|client_secrets)|/reasoningEngines/[^/]+/sessions"
)
_BEDROCK_MODEL = re.compile(
    r"arn:aws[\w-]*:bedrock:|([\w-]+\.)?(ai21|amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen|stability)\.\w+-"
)
_GOOGLE_MODEL = re.compile(r"(imagen|gemini-embedding|text-(multilingual-)?embedding|multimodalembedding)")
_SDK_USER_AGENT = re.compile(r"(OpenAI|Anthropic\w*)/|google-genai|^Agents/|^litellm/|Botocore/", re.IGNORECASE)
_SDK_HEADERS = ("x-stainless-lang", "x-goog-api-client", "x-goog-api-key", "x-amzn-bedrock-accept")
_ANTHROPIC_BODY = re.compile(rb'"anthropic_version"\s*:\s*"bedrock-')
_NAMES_MODEL = re.compile(rb'"model"\s*:\s*"|name="model"')  # in JSON or in a form
_STORED = re.compile(r"/(responses|interactions)/([^/]+)(/cancel)?$")
# Any application may have a route named "chat". The provider's is known by its address or by its client.
_CHAT_ADDRESSES = {COHERE: r"://api\.cohere\.(ai|com)/", OLLAMA: r"://(ollama\.com|[^/]+:11434)/"}
_MODEL = re.compile(r"/models/([^/]+):\w+$|/deployments/([^/]+)/|/model/(.+)/(?:converse|invoke)[\w-]*$")
_MODEL_IN_URL = re.compile(r"(/models/)[^/?]+(?=:|%3A)|(/deployments/|/model/)[^/?]+", re.IGNORECASE)


class Route(Struct, frozen=True):
    format: Format
    provider: str
    family: str  # whose errors the caller's SDK understands
    operation: str
    host: str
    certain: bool  # it is a provider's, whatever its body is like
    own_host: bool  # the provider's own
    direct: bool  # by its host, or by a path with no upstream's name before it, this is no gateway of ours
    streams: bool = False  # by its path; other formats say so in the body
    model: str = ""
    flat_usd: float = 0.0
    path_only: bool = False  # nothing in the address but a common path says that it is a provider's
    fetches: str = ""  # the id of the stored response that it reads or cancels


@lru_cache(maxsize=1024)
def find_route(method: str, url: str, api: str = "") -> Route | None:
    """None for what is free, or is no provider's. `api` says that the address is a provider's, and of which kind."""
    host, path = _host_and_path(url)
    own = _provider_at(host)
    known = own or (_APIS.get(api, OPENAI) if api else "")
    named = _MODEL.search(path)
    model = named[named.lastindex or 0] if named else ""
    streams = "stream" in path.rpartition("/")[2].rpartition(":")[2]
    direct = bool(own) or path.split("/")[1] in API_VERSIONS

    def route(wire: Format, family: str, operation: str = "", usd: float = 0, fetches: str = "") -> Route:
        provider = own or (AZURE if "/openai/deployments/" in path else family)
        certain = bool(known or model or usd) or type(wire) is OpenAIChat
        return Route(
            format=wire,
            provider=DECISIONS if own == OPENAI and path == "/v1/decisions" else billing_provider(provider, url),
            family=family,
            operation=operation or wire.operation,
            host=host,
            certain=certain,
            own_host=bool(own),
            direct=direct,
            streams=streams,
            model=model,
            flat_usd=usd,
            path_only=not known and _is_common(path, family, model, flat=bool(usd)),
            fetches=fetches,
        )

    if (stored := _STORED.search(path)) and method == ("POST" if stored[3] else "GET"):
        if stored[1] == "interactions":
            return route(INTERACTIONS, GEMINI, fetches=stored[2])
        return route(RESPONSES, OPENAI, fetches=stored[2])
    if method != "POST":
        return None
    for ending, wire, family in _METERED:
        if _ends(ending, path):
            if family in _CHAT_ADDRESSES:
                elsewhere = not (known or re.search(_CHAT_ADDRESSES[family], url))
                return structs.replace(route(wire, family), path_only=elsewhere, certain=True)
            return route(wire, family)
    if _ends(_FREE, path):
        return None
    for ending, operation, usd in _FLAT + _FLAT_AT_PROVIDERS if known else _FLAT:
        if _ends(ending, path):
            return route(OPAQUE, known or (BEDROCK if operation == "invoke" else OPENAI), operation, usd)
    return route(OPAQUE, known, UNKNOWN, OTHER_ROUTE_USD) if known else None


def by_body(route: Route, body: bytes) -> Route:
    """For the addresses that serve more than one format. A Bedrock profile's ARN does not say whose model it is."""
    if route.operation == "invoke" and _ANTHROPIC_BODY.search(body):
        wire = AnthropicMessages()
        return structs.replace(route, format=wire, operation=wire.operation, flat_usd=0.0, path_only=False)
    if route.format is INTERACTIONS and names_agent(body):
        return structs.replace(route, format=GeminiAgents())
    return route


def reaches_provider(route: Route, headers: Mapping[str, str], body: bytes) -> bool:
    """False for someone's own service, whose path only looks like a provider's."""
    if route.path_only and route.family in _CHAT_ADDRESSES:
        return route.family in headers.get("user-agent", "").lower()
    if not route.path_only or _SDK_USER_AGENT.search(headers.get("user-agent", "")):
        return True
    if "/bedrock/aws4_request" in headers.get("authorization", "") or any(name in headers for name in _SDK_HEADERS):
        return True
    return route.family == OPENAI and (bool(route.model and "api-key" in headers) or bool(_NAMES_MODEL.search(body)))


def with_model(url: str, model: str) -> str:
    """For the formats whose address names the model."""
    name = quote(model, safe="")
    return _MODEL_IN_URL.sub(lambda found: (found[1] or found[2]) + name, url, count=1)


def socket_family(url: str, api: str = "") -> str | None:
    """Whose model a WebSocket to this address would reach, if anyone's."""
    host, path = _host_and_path(url)
    if known := _provider_at(host) or (_APIS.get(api, OPENAI) if api else ""):
        return known
    if "BidiGenerate" in path:
        return GEMINI
    return OPENAI if re.search(r"/(v1|openai)/(realtime|responses)$", path) else None


def socket_route(url: str, api: str = "") -> Route | None:
    """The route of each response on a WebSocket, if its protocol is one that can be metered."""
    path = _host_and_path(url)[1]
    wire = {"responses": SocketResponses, "realtime": OpenAIRealtime}.get(posixpath.basename(path))
    if not wire or socket_family(url, api) in (None, GEMINI, VERTEX):
        return None
    route = find_route("POST", urlsplit(url)._replace(path=f"{posixpath.dirname(path)}/responses").geturl(), api)
    return route and structs.replace(route, format=wire(), certain=True, path_only=False)


def _is_common(path: str, family: str, model: str, flat: bool) -> bool:
    """Whether any service might have this path. One that names a provider's own model is not common."""
    if path.endswith("/interactions"):
        return True
    if family == BEDROCK:
        return not _BEDROCK_MODEL.match(model)
    return not _GOOGLE_MODEL.match(model) if path.endswith(":predict") else flat


def _host_and_path(url: str) -> tuple[str, str]:
    """The path as a server would take it, so that no other spelling of a paid route passes for a free one."""
    parts = urlsplit(url)
    return parts.hostname or "", posixpath.normpath("/" + unquote(parts.path).lstrip("/"))


def _provider_at(host: str) -> str:
    return next((provider for pattern, provider in _HOSTS.items() if re.fullmatch(pattern, host)), "")


def _ends(pattern: str, path: str) -> bool:
    return re.search(f"(?:{pattern})$", path, re.IGNORECASE) is not None
