# The 8-task vision suite, on FusionBench's fine-tunes of CLIP ViT-B/32.
# NOT RUN: a test validates this file's keys, but its models and data sets have not been loaded.
# docs/models.md says how its scores will differ from the published ones.
base: openai/clip-vit-base-patch32
rows: {validation: 512}
tasks:
  - name: sun397
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_sun397
    calibration: &sun397 {dataset: tanganke/sun397, split: train}
    validation: *sun397
    test: {<<: *sun397, split: test}
  - name: stanford-cars
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_stanford-cars
    calibration: &stanford-cars {dataset: tanganke/stanford_cars, split: train}
    validation: *stanford-cars
    test: {<<: *stanford-cars, split: test}
  - name: resisc45
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_resisc45
    calibration: &resisc45 {dataset: tanganke/resisc45, split: train}
    validation: *resisc45
    test: {<<: *resisc45, split: test}
    templates: 'satellite imagery of {}.'
  - name: eurosat
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_eurosat
    calibration: &eurosat {dataset: tanganke/eurosat, split: train}
    validation: *eurosat
    test: {<<: *eurosat, split: test}
    templates: 'a centered satellite photo of {}.'
  - name: svhn
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_svhn
    calibration: &svhn {dataset: ufldl-stanford/svhn, config: cropped_digits, split: train}
    validation: *svhn
    test: {<<: *svhn, split: test}
    templates: 'a photo of the number: "{}".'
  - name: gtsrb
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_gtsrb
    calibration: &gtsrb {dataset: tanganke/gtsrb, split: train}
    validation: *gtsrb
    test: {<<: *gtsrb, split: test}
    templates: 'a zoomed in photo of a "{}" traffic sign.'
  - name: mnist
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_mnist
    calibration: &mnist {dataset: ylecun/mnist, split: train}
    validation: *mnist
    test: {<<: *mnist, split: test}
    templates: 'a photo of the number: "{}".'
  - name: dtd
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_dtd
    calibration: &dtd {dataset: tanganke/dtd, split: train}
    validation: *dtd
    test: {<<: *dtd, split: test}
    templates: 'a photo of a {} texture.'
