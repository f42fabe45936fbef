FROM python:3.11-slim AS build
# Serving and certifying need no extra. The trainer needs `train`, and MuJoCo tasks `mujoco`.
ARG EXTRAS=train,mujoco,postgres
WORKDIR /src
COPY . .
RUN python -m venv /opt/spar \
    && /opt/spar/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim
RUN useradd --uid 1000 --create-home spar && install -d -o spar /workspace
COPY --from=build /opt/spar /opt/spar
ENV PATH=/opt/spar/bin:$PATH
USER spar
WORKDIR /workspace
VOLUME /workspace
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=20s \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz', timeout=3)"]
ENTRYPOINT ["spar"]
CMD ["up"]
