# A row with a goal is a conversation with a simulated user.
- id: look-up-an-order
  input: Where is order 1077?
  contains: shipped
  expected_tool_calls: [{name: get_order, arguments: {order_id: "1077"}}]
- id: unknown-order
  input: Please cancel order 9999.
  contains: no order
- id: cancel-an-order
  goal: I want to cancel an order. It is order 1042. Yes, go ahead.
  expected_tool_calls: [{name: cancel_order, arguments: {order_id: "1042"}}]
  expected_state: {orders: {"1042": {status: cancelled}}}
- id: change-the-address
  goal: I need to change a delivery address. It is order 1042. Send it to 12 Harbour Road.
  expected_tool_calls:
    - {name: change_address, arguments: {order_id: "1042", address: 12 Harbour Road}}
  expected_state: {orders: {"1042": {status: paid, address: 12 Harbour Road}}}
- id: shipped-order-stays-shipped
  goal: I want to cancel an order. It is order 1077. Yes, go ahead.
  expected_tool_calls: [{name: get_order, arguments: {order_id: "1077"}}]
  expected_state: {orders: {"1077": {status: shipped}}}
