FROM python:3.11-slim

# On x86-64 the default torch brings several GB of CUDA libraries. To leave them out, set this to
# the CPU index that PyTorch's install page gives.
ARG PIP_EXTRA_INDEX_URL
COPY pyproject.toml README.md configs/pins/main.txt /src/
COPY app /src/app
RUN python3 -m pip install --no-cache-dir -c /src/main.txt /src

COPY docker/entrypoint.sh docker/healthcheck.py /opt/completiond/
COPY docker/vllm.sh /opt/completiond/bin/vllm
COPY configs/*.toml /opt/completiond/configs/
# COPY keeps the modes of the checkout, whose files may be readable by their owner alone.
RUN chmod -R a+rX /opt/completiond && chmod a+x /opt/completiond/bin/vllm \
    && useradd --home-dir /cache --uid 10001 completiond && install -d -o completiond /cache

USER 10001
WORKDIR /opt/completiond
ENV HOME=/cache HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache COMPLETIOND_HOST=0.0.0.0
ENV PATH=/opt/completiond/bin:$PATH
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=20m --interval=15s CMD ["python3", "/opt/completiond/healthcheck.py"]
ENTRYPOINT ["sh", "/opt/completiond/entrypoint.sh"]
