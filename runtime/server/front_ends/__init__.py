"""AG-UI and the AI SDK's UI message stream, for chat front ends.

    a request --ag_ui, ai_sdk--> ChatInput --thread--> requests to a session
    its events --View--> items --following--> a Writer of that protocol

A client sends its whole history each time. `conversation` folds the log, which is the truth, and
`thread` takes from the client only what the log lacks.
"""
