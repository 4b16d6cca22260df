"""`StubServer` handlers for an agent that receives the cases of `make_echo_cases`."""


def get_case_index(request):
    return int(request.query.split()[1])


def make_failing_handler(failing_indexes, unreachable=()):
    def handle_request(request):
        if get_case_index(request) in unreachable:
            return 500
        return "wrong" if get_case_index(request) in failing_indexes else request.query

    return handle_request


def write_no_retry_config():
    with open("system.yaml", "w") as file:
        file.write("eval_pipeline: {retries: 0}")
    return "--system-config", "system.yaml"
