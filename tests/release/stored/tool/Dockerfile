FROM ghcr.io/fedlearnnet/python-tool-api/base-python-dep:0.7.12

WORKDIR /app
USER root
COPY vendor vendor
COPY requirements.txt .
RUN pip install --no-cache-dir --requirement requirements.txt

# The SDK creates ./data and ./model when it starts.
COPY . .
RUN chown --recursive nonroot:nonroot /app
ENV MPLCONFIGDIR=/tmp/matplotlib

USER nonroot
CMD ["python", "-m", "main"]
