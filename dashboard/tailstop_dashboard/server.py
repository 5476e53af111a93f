"""Streamlit, set up to talk to nobody but the collector and the person who opened it."""

from contextlib import suppress
from functools import partial

import streamlit as st
import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from streamlit.web.bootstrap import load_config_options

from tailstop.access import Access, Denied, listen
from tailstop_dashboard.app import main

SETTINGS = {
    "browser.gatherUsageStats": False,
    "client.allowedOrigins": [],
    "client.disableDataExport": True,  # a spreadsheet would run a tool name that starts with "="
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "logger.level": "error",
    "runner.postScriptGC": False,
    "server.baseUrlPath": "",
    "server.enableAgentApi": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": 1,
}
THEME = {
    "theme.baseFontSize": 15,
    "theme.baseRadius": "0.45rem",
    "theme.paddingTop": "0.5rem",
    "theme.paddingBottom": "3rem",
    "theme.showWidgetBorder": True,
    "theme.grayColor": "#8791a1",
    "theme.light.grayTextColor": "#5b6575",
    "theme.dark.grayTextColor": "#a5aebc",
    "theme.light.codeTextColor": "#1b2330",
    "theme.dark.codeTextColor": "#e4e8ef",
    "theme.light.primaryColor": "#2563c9",
    "theme.light.textColor": "#1b2330",
    "theme.light.secondaryBackgroundColor": "#f4f6f9",
    "theme.light.borderColor": "#dde2ea",
    "theme.light.orangeTextColor": "#b04a00",
    "theme.dark.primaryColor": "#4585e6",
    "theme.dark.linkColor": "#7fb0ff",
    "theme.dark.textColor": "#e4e8ef",
    "theme.dark.backgroundColor": "#11151c",
    "theme.dark.secondaryBackgroundColor": "#1a202a",
    "theme.dark.borderColor": "#2c3442",
}
# The browser fetches from no other site, whatever a trace says, and no other site may frame the buttons.
CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


def serve(host: str, port: int) -> None:
    access = Access(host)
    pages = st.App(partial(main, access))
    load_config_options(SETTINGS | THEME | {"server.address": host, "server.port": port})
    server = uvicorn.Config(own_pages_only(pages, access), log_level="error", timeout_graceful_shutdown=2)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(server).run([listen(host, port, "--port")])


def own_pages_only(app: ASGIApp, access: Access) -> ASGIApp:
    """Streamlit's own check trusts any page on localhost, and asks the internet for this machine's address."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = CONTENT_POLICY
            await send(message)

        try:
            if scope["type"] != "lifespan":
                headers = Headers(scope=scope)
                access.check_page(headers.get("host"), headers.get("origin"), headers.get("sec-fetch-dest"))
        except Denied as denied:
            if scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            else:
                await PlainTextResponse(str(denied), denied.status)(scope, receive, send)
        else:
            await app(scope, receive, send_with_policy)

    return checked
