"""The OpenAI dialect. It is always on, and its error shape is that of any path without another."""

from fastapi import APIRouter

from completiond.dialects.dialect import Dialect
from completiond.dialects.openai import (
    adapters,
    chat,
    completions,
    generative_scoring,
    loglikelihood,
    models,
    tokens,
)
from completiond.dialects.openai.render import error_body

jobs = APIRouter()
for _part in (completions, loglikelihood, chat):
    jobs.include_router(_part.router)

_router = APIRouter(tags=["OpenAI"])
for _routes in (jobs, generative_scoring.router, models.router, adapters.router, tokens.router):
    _router.include_router(_routes)

DIALECT = Dialect("openai", _router, "", error_body)
