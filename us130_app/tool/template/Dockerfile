FROM ghcr.io/fedlearnnet/python-tool-api/base-python-dep:0.7.12

WORKDIR /app
USER root
COPY vendor vendor
COPY requirements.txt .

# On Linux, the usual torch brings gigabytes of CUDA, and each clinic has five minutes to pull the image.
# So the CPU build is installed first, and pip then keeps it. The platform gives no container a GPU, so set
# CUDA to true only for an image that you run elsewhere.
ARG CUDA=false
RUN if [ "$CUDA" != true ]; then \
      grep '^torch' requirements.txt > /tmp/torch.txt && \
      pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu --requirement /tmp/torch.txt; \
    fi
RUN pip install --no-cache-dir --requirement requirements.txt

# For a prediction image, the pipeline has put the trained model into ./model, so .dockerignore must not list that.
# The SDK writes beside main.py when it starts.
COPY . .
RUN chown --recursive nonroot:nonroot /app
ENV MPLCONFIGDIR=/tmp/matplotlib

USER nonroot
CMD ["python", "-m", "main"]
