FROM python:3.11-slim AS build
# PyPI's torch for Linux brings several GB of CUDA libraries. This index has the CPU build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/fedsieve \
 && /opt/fedsieve/bin/pip install --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch
COPY . .
# Drop torch's C++ headers and test programs, and the uv that Flower brings along.
RUN /opt/fedsieve/bin/pip install . \
 && rm /opt/fedsieve/bin/uv \
 && cd /opt/fedsieve/lib/python3.11/site-packages/torch \
 && rm -rf include test \
 && find bin -type f ! -name torch_shm_manager -delete

FROM python:3.11-slim
COPY --from=build /opt/fedsieve /opt/fedsieve
ENV PATH=/opt/fedsieve/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
USER 1000:1000
ENTRYPOINT ["fedsieve"]
CMD ["--help"]
