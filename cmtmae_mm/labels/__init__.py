"""Turns labels, as annotation tools export them, into samples for OpenMMLab's data sets.

A label file becomes samples in one of these functions:

    classes   classes.read_classes, classes.read_multi_labels
              from class_folders, or a class_table with its table_columns and table_cells
    boxes     boxes.read_boxes
              `formats` picks coco, cvat, labelme, voc or yolo, which all give `shapes.Shape`s
    masks     masks.read_masks, for mask files
              mask_pairs finds them and mask_values surveys them; mask_schemes, mask_names and
              mask_objects tell what their values mean
              painting.paint_masks, for shapes in any of the formats of boxes

Before that, `layouts` finds a data set's splits. After it, `holdout` draws validation samples,
and `trained` recognises the photos that a model has learnt from.

`samples` describes a sample, and `names` cleans the names of classes and splits. `photos` lists the
labelled photos of any task, and `stock` has the data set and the loader that configs name.
"""
