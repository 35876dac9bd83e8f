# Adds the console:  docker compose -f compose.yml -f console.yml up -d
# Its login link is in `docker compose -f compose.yml -f console.yml logs console`.
services:
  console:
    image: ${GATEWAY_IMAGE:-buzz-gateway}
    pull_policy: never
    command: [console, --listen, "0.0.0.0:9465"]
    env_file: gateway.env
    # The gateway makes the store, or upgrades it.
    depends_on:
      gateway: {condition: service_healthy}
    volumes: ["data:/data"]
    ports: ["127.0.0.1:9465:9465"]
    # It shares no network with the workers. For a store on PostgreSQL, add the database's network.
    networks: [dashboards]
    healthcheck: {disable: true}
    read_only: true
    tmpfs: ["/tmp:mode=1777"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
