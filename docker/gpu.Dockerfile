# The tests run this version. Any 0.36 is supported.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# The base image has a newer NCCL than its torch asks for, and says so in UV_OVERRIDE. pip would
# ignore that and put the older one back. vLLM's kernels are built against these very packages, so
# the build fails if any of them changes.
COPY pyproject.toml README.md /src/
COPY app /src/app
RUN uv pip freeze --system > /src/before.txt \
    && uv pip install --system --no-cache /src \
    && uv pip freeze --system > /src/after.txt \
    && if changed=$(grep -vxFf /src/after.txt /src/before.txt); then \
        printf 'Installing completiond replaced %s\n' $changed >&2; exit 1; \
    fi

COPY docker/entrypoint.sh docker/healthcheck.py /opt/completiond/
COPY docker/vllm.sh /opt/completiond/bin/vllm
COPY configs/*.toml /opt/completiond/configs/
# COPY keeps the modes of the checkout, whose files may be readable by their owner alone.
RUN chmod -R a+rX /opt/completiond && chmod a+x /opt/completiond/bin/vllm \
    && useradd --home-dir /cache --uid 10001 completiond && install -d -o completiond /cache

USER 10001
WORKDIR /opt/completiond
# Triton, FlashInfer and the CUDA driver keep compiled kernels under HOME, so it is the volume too.
ENV HOME=/cache HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor COMPLETIOND_HOST=0.0.0.0
ENV PATH=/opt/completiond/bin:$PATH
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=20m --interval=15s CMD ["python3", "/opt/completiond/healthcheck.py"]
ENTRYPOINT ["sh", "/opt/completiond/entrypoint.sh"]
