"""The OpenAI protocol, which batch files use too, and the HTTP server."""
