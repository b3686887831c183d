FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tidegate \
 && /opt/tidegate/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim
COPY --from=build /opt/tidegate /opt/tidegate
# Open like /tmp, so that the container can run as whoever owns the mounted project.
RUN install -d -m 1777 /data
ENV PATH=/opt/tidegate/bin:$PATH TIDEGATE_DATA=/data/tidegate TIDEGATE_HOST=0.0.0.0
USER 1000:1000
WORKDIR /project
EXPOSE 8080
ENTRYPOINT ["tidegate"]
CMD ["--help"]
