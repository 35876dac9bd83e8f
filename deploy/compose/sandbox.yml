# Runs workers in the sandbox:  docker compose -f compose.yml -f sandbox.yml up -d
services:
  gateway:
    environment:
      BUZZ_GATEWAY_SANDBOX: "on"
    # Docker's defaults allow Landlock, and so nothing else changes. Bubblewrap keeps more from a worker, but it
    # needs Docker's own filters off:
    # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
