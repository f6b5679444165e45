"""What a text model can be asked to do. It knows nothing of HTTP, or of any client's dialect."""
