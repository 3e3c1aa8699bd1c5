# The app, its routes and Ray Serve, for a host with an NVIDIA GPU. docs/serving.md has the commands.
# `devel`, because `aoti` and Triton compile on the machine that runs them.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv g++ \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && install -d -o ubuntu /home/ubuntu/.cache
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 GRADIO_ANALYTICS_ENABLED=False

# torch has a layer of its own, so that a change to the source does not download it again.
RUN pip install --no-cache-dir torch==2.13.0
COPY pyproject.toml README.md LICENSE /src/
COPY optim /src/optim
COPY zerostream /src/zerostream
COPY benchmarks/results /src/benchmarks/results
RUN pip install --no-cache-dir "/src[ray]"

USER ubuntu
WORKDIR /home/ubuntu
# Models, AOTI packages and Triton's kernels.
VOLUME /home/ubuntu/.cache
ENV TRITON_CACHE_DIR=/home/ubuntu/.cache/triton
EXPOSE 7860
HEALTHCHECK --start-period=20m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7860/health')"]
ENTRYPOINT ["zerostream", "serve", "--host", "0.0.0.0", "--port", "7860"]
