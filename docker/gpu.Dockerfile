# The default is the version that the tests run. Any from 0.32 to 0.35 is supported.
ARG VLLM_VERSION=0.32.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# Without pins, so that vLLM's own torch, transformers and FastAPI stay as they are.
COPY pyproject.toml README.md /src/
COPY app /src/app
RUN python3 -m pip install --no-cache-dir /src

RUN useradd --create-home --uid 10001 completiond && install -d -o completiond /cache
COPY docker/entrypoint.sh docker/healthcheck.py /opt/completiond/
COPY configs/*.toml /opt/completiond/configs/

USER 10001
WORKDIR /opt/completiond
ENV HOME=/home/completiond HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache COMPLETIOND_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=20m --interval=15s CMD ["python3", "/opt/completiond/healthcheck.py"]
ENTRYPOINT ["sh", "/opt/completiond/entrypoint.sh"]
