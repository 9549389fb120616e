# One hidden token, and a hidden span of three, in the middle of held-out passages.
kind: cloze
title: Cloze
metrics: [accuracy, loss, chain_loss, span_loss]
