# For the OpenTelemetry Collector (contrib or k8s), in front of a fleet: all spans of a trace go to one collector.
# It needs v0.153.0 or newer. Before that, the exporter `load_balancing` was named `loadbalancing`.
receivers:
  otlp:
    protocols:
      # It adds the token to whatever it is sent, so open these only to your agents.
      grpc: {endpoint: "127.0.0.1:4317"}
      http: {endpoint: "127.0.0.1:4318"}

exporters:
  load_balancing:
    routing_key: traceID
    resolver:
      dns: {hostname: tailstop-collectors, port: "4317"} # a name with an address for each healthy collector
    protocol:
      otlp:
        tls: {insecure: true}
        headers: {authorization: "Bearer ${env:TAILSTOP_AGENT_TOKEN}"}
        # Retries are left to the level above, which can choose another collector.
        sending_queue: {enabled: false}
        retry_on_failure: {enabled: false}
    sending_queue: {enabled: true}
    retry_on_failure: {enabled: true}

service:
  pipelines:
    traces: {receivers: [otlp], exporters: [load_balancing]}
    logs: {receivers: [otlp], exporters: [load_balancing]}
