"""What machines call: both APIs, /healthz and /metrics. Include `tasks_app.http.urls` to serve them."""
