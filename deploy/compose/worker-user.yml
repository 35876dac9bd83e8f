# Runs workers as another user:  docker compose -f compose.yml -f worker-user.yml up -d
services:
  gateway:
    # Only root is handed added capabilities. The image keeps these three and changes to its own user at once.
    user: "0"
    cap_add: [SETUID, SETGID, KILL]
    environment:
      BUZZ_GATEWAY_WORKER_USER: worker
