- conversation_group_id: order
  turns:
    - turn_id: ask
      query: '{"order": 42}'
