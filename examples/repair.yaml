base: HuggingFaceTB/SmolLM2-135M-Instruct
experts:
  sql: ./sql-lora              # a LoRA adapter or a full fine-tune
tasks:
  - name: sql
    expert: sql
    kind: generation
    chat: true
    data: sql.jsonl            # columns `prompt` and `answer`, or `messages`
    floor: 0.95                # keep 95% of the fine-tune's score
