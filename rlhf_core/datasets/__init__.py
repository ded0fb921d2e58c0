"""Turns the user's data files into the tokenised rows that the stages train on.

`preparation` runs the whole way for the `prepare` stage, and `preview` for `rlhf data show`. Three subpackages do the
steps. Each may import from those listed above it, and never from those below:

    io/      files to rows
    parse/   rows to conversations
    render/  conversations to tokens

On the way, a row takes these forms:

    RawRow       rows              The values that a file holds, under the file's own column names.
    RowValues    parse.row_values  The same values, looked up by role: prompt, chosen, label and so on.
    ParsedRow    rows              A prompt and its answers as messages, whatever the file's format was.
    RenderedRow  render.renderer   The text that the chat template makes of those messages.
    Group        ..trajectories    The token ids of a prompt and its answers, with their loss masks.
    PreparedRow  prepared          A `Group` cut to length, with its messages. This is what is stored.
"""
