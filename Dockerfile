FROM python:3.11-slim AS build
# PyPI's torch for Linux brings several GB of CUDA libraries. This index has the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/fedsieve \
 && /opt/fedsieve/bin/pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch
COPY . .
# Nothing here compiles against torch or calls uv, which Flower brings along.
RUN /opt/fedsieve/bin/pip install . \
 && cd /opt/fedsieve && rm -rf bin/uv lib/*/site-packages/torch/include lib/*/site-packages/torch/test

FROM python:3.11-slim
COPY --from=build /opt/fedsieve /opt/fedsieve
ENV PATH=/opt/fedsieve/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
USER 1000:1000
ENTRYPOINT ["fedsieve"]
CMD ["--help"]
