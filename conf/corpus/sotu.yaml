# The State of the Union addresses. They were transcribed by the American Presidency Project (Gerhard
# Peters and John T. Woolley).
builtin: sotu
heldout: 0.05
document_chars: 10000
