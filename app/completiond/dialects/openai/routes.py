"""The OpenAI dialect. It is always on, and its error shape is that of any path without another."""

from fastapi import APIRouter

from completiond.dialects.dialect import Dialect
from completiond.dialects.openai import chat, completions, loglikelihood, models, tokens
from completiond.dialects.openai.render import error_body

v1 = APIRouter()
for _part in (completions, loglikelihood, chat, models):
    v1.include_router(_part.router)

_router = APIRouter(tags=["OpenAI"])
_router.include_router(v1)
_router.include_router(tokens.router)

DIALECT = Dialect("openai", _router, "", error_body)
