- conversation_group_id: password
  turns:
    - turn_id: ask
      query: How can I reset my password?
      expected_keywords: [[forgot password]]

- conversation_group_id: hours
  turns:
    - turn_id: ask
      query: When are you open today?
      expected_keywords: [[nine, five]]
