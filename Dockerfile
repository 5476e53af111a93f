FROM python:3.13-slim

COPY pyproject.toml README.md LICENSE /src/
COPY instrumentation /src/instrumentation
COPY collector /src/collector
COPY dashboard /src/dashboard
COPY cli /src/cli
RUN pip install --no-cache-dir "/src[server,fleet,s3]" \
    && useradd --create-home --uid 10001 tailstop \
    && install --directory --owner tailstop --mode 700 /data

USER tailstop
ENV TAILSTOP_HOME=/data
WORKDIR /data
VOLUME /data
EXPOSE 4317 4318 4319 8501
CMD ["sh", "-c", "tokens=$(tailstop tokens) && export ${tokens:?} && exec tailstop up --host 0.0.0.0"]
