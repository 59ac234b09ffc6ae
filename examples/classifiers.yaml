base: sentence-transformers/all-MiniLM-L6-v2
tasks:
  - name: sentiment
    expert: ./sentiment        # a full fine-tune
    kind: text-classification
    data: sentiment.csv        # columns `text` and `label`
  - name: topic
    expert: ./topic-lora       # a LoRA adapter
    kind: text-classification
    data: topic.csv
    classes: [billing, delivery, other]
