agents:
  default:
    agent: help
  help:
    type: faq
    answers:
      How do I reset my password?: Choose Forgot password on the sign-in page.
      When are you open?: From nine to five, Monday to Friday.

metrics_metadata:
  turn_level:
    acme:brevity:
      default: true
      max_words: 12
    custom:keywords_eval:
      default: true
