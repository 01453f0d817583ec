"""From a request to its tokens: the API, the scheduler and the step."""
