import pytest

from tailstop.providers.routes import find_route, reaches_provider

COMMON_PATHS = [
    "/model/risk/invoke",
    "/model/risk.v2/invoke",
    "/model/embed-products/invoke",
    "/model/support/converse",
    "/v1/images/generations",
    "/v1/audio/speech",
    "/v1/models/user-embedding:predict",
]


def is_metered(url, headers=None, body=b'{"amount": 10}'):
    return reaches_provider(find_route("POST", url), headers or {"user-agent": "python-httpx/0.28"}, body)


@pytest.mark.parametrize("path", COMMON_PATHS)
def test_a_path_alone_makes_no_service_a_provider(path):
    assert not is_metered(f"http://scoring.example{path}")


@pytest.mark.parametrize("agent", ["OpenAI/Python 2.8", "Boto3/1.40 md/Botocore#1.40 Botocore/1.40"])
@pytest.mark.parametrize("path", COMMON_PATHS)
def test_a_providers_sdk_is_metered_at_any_address(path, agent):
    assert is_metered(f"http://proxy.example{path}", {"user-agent": agent})


def test_a_providers_host_or_model_is_enough():
    assert is_metered("https://api.openai.com/v1/images/generations")
    assert is_metered("http://proxy.example/model/us.amazon.nova-pro-v1%3A0/invoke")
    assert is_metered("http://proxy.example/v1/images/generations", body=b'{"model": "gpt-image-1"}')
    assert not is_metered("http://scoring.example/model/risk/invoke", body=b'{"model": "v2"}')
