# The 14-task vision suite, on FusionBench's fine-tunes of CLIP ViT-B/32.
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
  - name: oxford_flowers102
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_oxford_flowers102
    calibration: &oxford_flowers102 {dataset: dpdl-benchmark/oxford_flowers102, split: train}
    validation: *oxford_flowers102
    test: {<<: *oxford_flowers102, split: test}
    templates: 'a photo of a {}, a type of flower.'
    classes: data/flowers102.txt    # Its data set numbers them. Write their names, one a line.
  - name: pcam
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_pcam
    calibration: &pcam {dataset: 1aurent/PatchCamelyon, split: train}
    validation: *pcam
    test: {<<: *pcam, split: test}
    templates: 'this is a photo of {}'
    classes: [lymph node, lymph node containing metastatic tumor tissue]
  - name: fer2013
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_fer2013
    calibration: &fer2013 {dataset: clip-benchmark/wds_fer2013, split: train}
    validation: *fer2013
    test: {<<: *fer2013, split: test}
    templates: 'a photo of a {} looking face.'
    classes: data/fer2013.txt    # Its data set has these in classnames.txt.
    columns: {image: jpg, label: cls}
  - name: oxford-iiit-pet
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_oxford-iiit-pet
    calibration: &oxford-iiit-pet {dataset: timm/oxford-iiit-pet, split: train}
    validation: *oxford-iiit-pet
    test: {<<: *oxford-iiit-pet, split: test}
    templates: 'a photo of a {}, a type of pet.'
  - name: stl10
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_stl10
    calibration: &stl10 {dataset: tanganke/stl10, split: train}
    validation: *stl10
    test: {<<: *stl10, split: test}
  - name: cifar100
    kind: image-classification
    expert: tanganke/clip-vit-base-patch32_cifar100
    calibration: &cifar100 {dataset: tanganke/cifar100, split: train}
    validation: *cifar100
    test: {<<: *cifar100, split: test}
