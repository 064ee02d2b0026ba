"""The OpenAI dialect. It is always on, and its error shape is that of any path without another."""

from fastapi import APIRouter

from completiond.dialects.dialect import Dialect
from completiond.dialects.openai import (
    adapters,
    chat,
    completions,
    distributions,
    generative_scoring,
    loglikelihood,
    models,
    tokens,
)
from completiond.dialects.openai.rendering.render import error_body

jobs = APIRouter()
for _part in (completions, loglikelihood, chat):
    jobs.include_router(_part.router)

_router = APIRouter(tags=["OpenAI"])
_router.include_router(jobs)
for _part in (generative_scoring, distributions, models, adapters, tokens):
    _router.include_router(_part.router)

DIALECT = Dialect("openai", _router, "", error_body)
