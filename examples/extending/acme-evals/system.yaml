agents:
  default:
    agent: parrot
  parrot:
    type: command
    command: [cat]

metrics_metadata:
  turn_level:
    acme:json:
      default: true
