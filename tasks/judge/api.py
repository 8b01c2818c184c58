"""One question to a model behind an OpenAI-compatible URL, with a timeout and bounded retries."""

import json
from typing import Any

from utils.errors import RunError

ROUTE = "/chat/completions"
BUSY_STATUSES = (408, 429)  # in the 400s, but no fault of the request


class ApiFailure(RunError):
    """The call got no usable reply."""


class Unreachable(ApiFailure):
    """Nothing listens at the URL."""


class Refused(ApiFailure):
    """The server calls the request itself wrong, so a retry would not help."""


def ask(
    url: str,
    body: dict[str, Any],
    timeout: float,
    retries: int,
    key: str | None,
    use_proxy: bool,
    follow_redirects: bool = True,
) -> str:
    """The text of the reply. `url` is a server's root, its API's root, or the whole route."""
    import openai  # takes a second, and most runs ask nothing

    base_url = url.rstrip("/").removesuffix(ROUTE)
    has_path = base_url.count("/") != 2  # `http://host` has two
    if not has_path:
        base_url += "/v1"
    route = base_url + ROUTE
    # Left alone, the client would send the OpenAI account that it finds in the environment to any server.
    headers = {
        "Authorization": f"Bearer {key}" if key else openai.Omit(),
        "OpenAI-Organization": openai.Omit(),
        "OpenAI-Project": openai.Omit(),
    }
    try:
        with openai.OpenAI(
            base_url=base_url,
            api_key=key or "unused",
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(trust_env=use_proxy, follow_redirects=follow_redirects),
        ) as client:
            # `post` sends the body as it is, with the fields that only vLLM knows.
            reply = client.post(ROUTE, body=body, cast_to=str, options={"headers": headers})
        return str(json.loads(reply)["choices"][0]["message"]["content"])
    except openai.APIStatusError as error:
        status = error.status_code
        message = f"{route} answered {status}: {error.response.text[:300]}"
        if 400 <= status < 500 and status not in BUSY_STATUSES:
            raise Refused(message) from error
        raise ApiFailure(message) from error
    except openai.APITimeoutError as error:
        # By name, because the HTTP library behind `openai` differs between its versions.
        if type(error.__cause__).__name__ == "ConnectTimeout":
            raise Unreachable(f"{route} cannot be reached: no connection within {timeout} s") from error
        raise ApiFailure(f"{route} gave no reply within {timeout} s") from error
    except openai.APIConnectionError as error:
        raise Unreachable(f"{route} cannot be reached: {error.__cause__ or error}") from error
    except Exception as error:  # a malformed URL or reply; the former raises the HTTP library's own type
        raise ApiFailure(f"{route} gave no reply: {error!r}") from error
