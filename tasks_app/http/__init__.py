"""What machines call: the control API, /healthz and /metrics. Include `tasks_app.http.urls` to serve them."""
